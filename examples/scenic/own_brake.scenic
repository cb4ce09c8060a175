"""The ego's own behaviour brakes for what the detector reports, and the spec reads what the program records.

    falsifier run examples/scenic/own_brake.scenic --controller scenic --spec "always (separation > 5.5)"
"""

param map = localPath("crossroads.xodr")
model scenic.domains.driving.model

def somethingAhead(car):
    return any(abs(each.left) < 1.5 and each.ahead < 4 + 1.2 * car.speed for each in detections())

behavior Cautious(speed):
    try:
        do FollowLaneBehavior(speed)
    interrupt when somethingAhead(self):
        take SetThrottleAction(0), SetBrakeAction(1)

speed = Range(6, 14)
stopped = new Car at Range(80, 150) @ Normal(-1.75, 0.25)
ego = new Car at (stopped.position.x - 45) @ -1.75, with speed speed, with behavior Cautious(speed)

record (distance to stopped) as separation
terminate when ego.speed == 0
