"""The units of the signals of driving, Scenic and robot worlds."""

SIGNAL_UNITS = {
    **dict.fromkeys(("gap", "lane_offset", "lane_margin", "miss", "distance"), "m"),
    **dict.fromkeys(("time", "ttc"), "s"),
    "speed": "m/s",
    "acceleration": "m/s2",
    "steering": "rad",
    "brake": "1",
}
