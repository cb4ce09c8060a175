"""The ego crosses the junction, and another car cuts across its path.

    falsifier run examples/scenic/junction.scenic --budget 300 --camera fov=90
"""

param map = localPath("crossroads.xodr")
model scenic.simulators.newtonian.driving_model

ours = Uniform(*network.intersections[0].maneuvers)
theirs = Uniform(*ours.conflictingManeuvers)

def lanesOf(maneuver):
    return [maneuver.startLane, maneuver.connectingLane, maneuver.endLane]

def before(maneuver):
    return new OrientedPoint at maneuver.startLane.centerline[-1]

ego = new Car following roadDirection from before(ours) for Range(-30, -15),
    with speed 8,
    with behavior FollowTrajectoryBehavior(8, lanesOf(ours))
other = new Car following roadDirection from before(theirs) for Range(-30, -10),
    with speed 6,
    with behavior FollowTrajectoryBehavior(Range(5, 10), lanesOf(theirs))

terminate after 8 seconds
