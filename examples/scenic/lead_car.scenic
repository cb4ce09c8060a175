"""The car ahead brakes hard, somewhere on the map.

    falsifier run examples/scenic/lead_car.scenic --budget 300
"""

param map = localPath("crossroads.xodr")
model scenic.domains.driving.model

speed = Range(8, 16)
headway = Range(14, 35)
brakeAfter = Range(1, 3)
braking = Range(0.4, 1)

behavior DriveThenBrake():
    do FollowLaneBehavior(speed) for brakeAfter seconds
    while True:
        take SetThrottleAction(0), SetBrakeAction(braking)

lane = Uniform(*[lane for road in network.roads for lane in road.lanes])
ego = new Car on lane.centerline, with speed speed, with behavior FollowLaneBehavior(speed)
lead = new Car following roadDirection for headway, with speed speed, with behavior DriveThenBrake()

require (distance from lead to lane.centerline[-1]) > 60
record lead.speed as lead_speed
terminate after 8 seconds
