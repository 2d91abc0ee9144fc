from tests.release import interface


def test_the_record_is_todays_public_interface():
    advice = (
        "run python -m tests.release.interface, and give what has gone or changed its upgrade step in the changelog"
    )
    assert interface.describe() == interface.recorded(), advice
