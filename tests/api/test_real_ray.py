"""Ray's dashboard has more parts than we can vouch for, so its tests run where there is no route out."""

from pathlib import Path

from tests.isolation import passed_in_isolation


def test_runs_on_a_real_ray_through_a_real_uvicorn(tmp_path):
    assert passed_in_isolation(Path(__file__).with_name("on_real_ray.py"), tmp_path) == 1
