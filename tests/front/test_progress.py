from quantmesh.progress import LoadProgress


def test_the_end_of_a_download_shows_although_its_smaller_files_ended_first(capfd):
    with LoadProgress() as progress:
        for done, total in [(0, 700), (700, 700), (2e6, 2e6), (9e6, 9e6), (9e6, 9e6)]:
            progress("download", int(done), int(total))
    assert capfd.readouterr().err.splitlines() == ["Downloading: 2 of 2 MB", "Downloading: 9 of 9 MB"]
