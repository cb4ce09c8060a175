"""Ordinary following in fair weather. Only a fast, close ego behind a car that brakes hard comes near it.

    falsifier run examples/scenic/rare_failure.scenic --budget 600 --spec "always (gap > 1)"
"""

param map = localPath("crossroads.xodr")
model scenic.domains.driving.model

param fog = Range(0, 0.3)
param rain = Range(0, 0.3)
param sun_elevation = Range(15, 80)

speed = Range(6, 18)
headway = Range(13, 45)
braking = Range(0.3, 1)

behavior DriveThenBrake():
    do FollowLaneBehavior(speed) for 1 seconds
    while True:
        take SetThrottleAction(0), SetBrakeAction(braking)

ego = new Car at Range(15, 60) @ -1.75, with speed speed, with behavior FollowLaneBehavior(speed)
lead = new Car at ego offset by Normal(0, 0.2) @ headway, with speed speed, with behavior DriveThenBrake()

terminate after 6 seconds
