"""Someone steps out in front of a parked truck. This is written for CARLA and VerifAI, and needs neither.

    falsifier run examples/scenic/jaywalker.scenic --budget 300
"""

param map = localPath("crossroads.xodr")
model scenic.simulators.carla.model

param speed = VerifaiRange(7, 13)
param trigger = VerifaiRange(18, 35)
param pace = VerifaiRange(1, 2.2)

behavior StepOut():
    while (distance from self to ego) > globalParameters.trigger:
        wait
    do WalkForwardBehavior(globalParameters.pace)

spot = new OrientedPoint at Range(80, 160) @ -1.75, facing roadDirection
ego = new Car behind spot by 40,
    with blueprint "vehicle.lincoln.mkz_2017",
    with speed globalParameters.speed,
    with behavior FollowLaneBehavior(globalParameters.speed)
truck = new Truck at spot offset by 3.8 @ -7, facing spot.heading, with regionContainedIn None
walker = new Pedestrian at spot offset by 4 @ 0,
    facing 90 deg relative to spot.heading,
    with regionContainedIn None,
    with behavior StepOut()

terminate when ego.position.x > spot.position.x + 5
