from ffcli.text import counted, printable


def test_what_a_terminal_would_obey_is_spelt_out_and_any_alphabet_is_kept():
    assert printable("é層\x1b[2J\u202e\n\ud800") == "é層\\x1b[2J\\u202e\\n\\ud800"


def test_a_message_shows_an_override_of_the_writing_direction(cli):
    assert "a\\u202eb" in cli("infer-shapes", "-", stdin={"nodes": [{"name": "a\u202eb", "op": "rleu"}]}).err


def test_a_noun_agrees_with_its_count():
    assert [counted(1, "node"), counted(1000, "node"), counted(0, "process")] == [
        "1 node",
        "1,000 nodes",
        "0 processes",
    ]
