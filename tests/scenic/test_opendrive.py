"""Maps that Scenic's reader would misread."""

import pytest

from falsifier.errors import InputError
from falsifier.scenarios.scenic.maps import read_map

WIDTH = '<width sOffset="0" a="3" b="0" c="0" d="0"/>'
ROAD = f"""
<road id="7" length="80" junction="-1" rule="RHT">
  <planView><geometry s="0" x="0" y="0" hdg="0" length="80.0"><line/></geometry></planView>
  <lanes><laneSection s="0"><right><lane id="-1" type="driving">{WIDTH}</lane></right></laneSection></lanes>
</road>
"""


def read_roads(directory, roads):
    (directory / "map.xodr").write_text(f"<OpenDRIVE>{roads}</OpenDRIVE>")
    return read_map(directory / "map.xodr")


def test_right_hand_road_has_its_area_and_direction(tmp_path):
    (lane,) = read_roads(tmp_path, ROAD).lanes
    assert lane.polygons.area == pytest.approx(80 * 3, rel=0.01)
    assert lane.centerline.points[-1][:2] == pytest.approx((80, -1.5))


@pytest.mark.parametrize(
    ("original", "replacement", "message"),
    [
        ("RHT", "LHT", r'Road 7 .* left-hand traffic \(rule="LHT"\)'),
        (WIDTH, WIDTH + '<userData><vectorLane travelDir="backward"/></userData>', "left-hand traffic .*travelDir"),
        ('type="driving"', 'type="driving" direction="reversed"', 'direction="reversed"'),
        ("<width", "<border", "<border>"),
        ("<laneSection", '<laneSection singleSide="true"', "singleSide"),
        ("<planView>", '<include file="more.xml"/><planView>', "<include>"),
        ("</road>", "</road>" + ROAD, "2 roads with id=7"),
        ('length="80"', 'length="800"', "road 7 .* cover 240 m2, .* give 2,400 m2"),
        ("driving", "bidirectional", "no drivable lane"),
    ],
)
def test_unsupported_map_is_refused_by_name(tmp_path, original, replacement, message):
    with pytest.raises(InputError, match=message):
        read_roads(tmp_path, ROAD.replace(original, replacement))
