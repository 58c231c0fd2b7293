from rollcage.cli.views.layout import Row, render, section, table

PATH = "/data/" + "a-long-folder/" * 8 + "clip.mp4"


def test_a_path_is_never_broken_or_cut_and_the_words_around_it_wrap():
    lines = render([Row(f"some words before {PATH} and a few more after it", "  fix  ")], 24).split("\n")
    assert lines == ["  fix  some words before", f"       {PATH}", "       and a few more", "       after it"]


def test_a_users_text_is_not_read_as_markup_or_emoji():
    text = r"[bold]x[/bold] [/nothing] :smile: \[red] 12 'quoted'"
    assert render([Row(text), *table({text: text})], 200) == f"{text}\n  {text}  {text}"


def test_no_line_ends_in_a_space():
    rows = [Row("one two three four five six   ", "  "), Row(), *section("Title", table({"a": "", "long": "b "}))]
    assert render(rows, 20).split("\n") == ["  one two three four", "  five six", "", "", "Title", "  long  b"]


def test_wide_characters_count_as_two_columns():
    assert render([Row("画像画像画像 画像画像画像")], 20) == "画像画像画像\n画像画像画像"
