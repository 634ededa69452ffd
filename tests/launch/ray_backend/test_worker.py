import sys

from orchestrator.launch.ray_backend.worker import printing_as_events


def test_whole_lines_and_the_last_state_of_a_bar_become_events():
    events = []
    with printing_as_events(events.append):
        sys.stdout.reconfigure(line_buffering=True)
        print("one\ntwo", "ü")
        sys.stdout.buffer.write(b"bytes\r\n")
        for share in (10, 100):
            print(f"\r{share}%", end="", file=sys.stderr)
    assert [event.text for event in events] == ["one", "two ü", "bytes", "100%"]
