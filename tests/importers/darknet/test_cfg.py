"""The cfg's text: what is plain converts, and what the forks read differently needs a dialect."""

import pytest

import convchain
from tests.importers.darknet.cfgs import anchors, notes, refusal, run, write

NBSP = "\xa0"


def scaled(folder, lines, **options):
    """What an upsample with these lines makes of a single 1."""
    return run(write(folder, f"[upsample] {lines}", (1, 1, 1)), [1], **options)


@pytest.mark.parametrize(
    "lines",
    [
        "stride=3 scale=.25",
        "stride\t=\t+3 scale=2.5e-1f",
        "stride=3.0#three scale=0.25;quarter",
        "stride= stride=3 scale=.25 stride=3#again",
        f"stride=3{NBSP} {NBSP} {NBSP}#comment scale=.25{NBSP}",
        "stride=3\r scale=.25\r \x1a",
        "stride=3 scale=.25 Learning_Rate=1 colour=red",
    ],
)
def test_plain_spellings(lines, tmp_path):
    assert scaled(tmp_path, lines).tolist() == [[[0.25] * 3] * 3]


@pytest.mark.parametrize(
    ("lines", "cause", "darknet_stride"),
    [
        ("stride=3.9", "reads '3.9' as 3", 3),
        ("stride=1e1", "reads '1e1' as 1", 1),
        ("stride=3px", "reads '3px' as 3", 3),
        ("stride=3 stride=4", "given twice, as 3 and as 4", 3),
        ("stride stride=3", "has no value", 2),
        ("STRIDE=3", "Did you mean stride", 2),
        ("strides=3", "Did you mean stride", 2),
        ("stride:3", "Did you mean stride", 2),
        (f"stride{NBSP}=3", r"ignores 'stride\xa0'", 2),
        (f"{NBSP}stride=3", r"ignores '\xa0stride'", 2),
        ("\u200bstride=3", r"ignores '\u200bstride'", 2),
    ],
)
def test_doubtful_lines_need_a_dialect_and_are_then_reported(lines, cause, darknet_stride, tmp_path):
    cfg = write(tmp_path, f"[upsample] {lines}", (1, 1, 1))
    message = refusal(cfg)
    assert cause in message and "--dialect" in message and "m.cfg, line" in message
    assert run(cfg, dialect="alexeyab").shape == (1, darknet_stride, darknet_stride)
    assert "stride" in notes(cfg, dialect="alexeyab").lower()


@pytest.mark.parametrize("lines", ["stride=3px", "stride=1~1", "stride=3 stride=4", "strides=3"])
def test_hank_stops_at_junk_duplicates_and_misspelt_keys(lines, tmp_path):
    assert "stride" in refusal(write(tmp_path, f"[upsample] {lines}"), dialect="hank")


@pytest.mark.parametrize("value", ["0x10", "inf", "-NaN", "1e39", "9" * 400])
@pytest.mark.parametrize("dialect", [None, "alexeyab"])
def test_numbers_must_be_finite_and_decimal(value, dialect, tmp_path):
    assert "scale=" in refusal(write(tmp_path, f"[upsample] scale={value}"), dialect=dialect)


def test_a_very_long_value_is_refused_in_a_short_message(tmp_path):
    assert len(refusal(write(tmp_path, f"[upsample] scale={'1' * 1_000_000}x"))) < 500


def test_a_key_that_matters_here_is_not_taken_for_a_training_key(tmp_path):
    assert "Did you mean reverse" in refusal(write(tmp_path, "[reorg] stride=2 Reverse=1", (4, 2, 2)))


@pytest.mark.parametrize(
    ("value", "cause"), [("leaky#note", "comment"), (f"leaky{NBSP}", "invisible"), ("Leaky", "Did you mean leaky?")]
)
def test_activations_that_two_forks_run_as_relu(value, cause, tmp_path):
    cfg = write(tmp_path, f"[maxpool] [shortcut] from=0 activation={value}", (1, 1, 1))
    assert cause in refusal(cfg)
    assert run(cfg, [-1], dialect="alexeyab").item() == run(cfg, [-1], dialect="pjreddie").item() == 0


def test_hank_takes_comments_as_comments(tmp_path):
    cfg = write(tmp_path, "[maxpool] [shortcut] from=0#a,b activation=leaky#note", (1, 1, 1))
    assert run(cfg, [-1], dialect="hank").item() == pytest.approx(-0.2)


@pytest.mark.parametrize("layers", ["-1,", "-1#a,b"])
def test_a_stray_comma_adds_layer_zero(layers, tmp_path):
    cfg = write(tmp_path, f"[maxpool] [upsample] stride=1 scale=2 [route] layers={layers}", (1, 1, 1))
    assert "layers" in refusal(cfg)
    assert run(cfg, [1], dialect="alexeyab").ravel().tolist() == [2, 1]


def two_anchors(folder, keys):
    return write(folder, f"[yolo] classes=1 num=2 {keys}", (12, 1, 1))


@pytest.mark.parametrize("text", ["22,23~~32,33", "22~23\t32~33", "22;23;32;33", "(22,23),,(32,33),", "22x23/32x33#1"])
def test_hank_splits_a_list_at_any_separator(text, tmp_path):
    assert anchors(two_anchors(tmp_path, f"anchors={text}"), dialect="hank") == [22, 23, 32, 33]
    assert anchors(two_anchors(tmp_path, f"anchors={text} mask=1~0,"), dialect="hank") == [32, 33, 22, 23]


@pytest.mark.parametrize(("text", "misread"), [("22,23~~32,33", 2332), ("22,23;32,33", 23)])
@pytest.mark.parametrize("dialect", ["alexeyab", "pjreddie"])
def test_numbers_without_a_comma_need_a_dialect(text, misread, dialect, tmp_path):
    cfg = two_anchors(tmp_path, f"anchors={text}")
    assert f"has no comma, and is read as '{misread}'" in refusal(cfg)
    assert anchors(cfg, dialect=dialect) == [22, misread, 33, 0.5]
    assert "has no comma" in notes(cfg, dialect=dialect)


def test_hank_splits_the_layers_of_a_route(tmp_path):
    cfg = write(tmp_path, "[maxpool] [upsample] stride=1 scale=2 [route] layers=0~1", (1, 1, 1))
    assert run(cfg, [1], dialect="hank").ravel().tolist() == [1, 2]
    assert "has no comma" in refusal(cfg)


@pytest.mark.parametrize("dialect", [None, "alexeyab", "pjreddie", "hank"])
def test_an_anchor_must_have_a_size(dialect, tmp_path):
    for keys in ("anchors=0,6,~0,9,~1,8,~2,4", "anchors=0,6,~1,9,~1,8,~2,4 mask=1,1", "anchors=1,2,3,-4"):
        assert "anchors holds a size of" in refusal(two_anchors(tmp_path, keys), dialect=dialect)


@pytest.mark.parametrize("dialect", [None, "alexeyab", "pjreddie", "hank"])
def test_surplus_anchors_are_reported(dialect, tmp_path):
    cfg = two_anchors(tmp_path, "anchors=1,2,~3,4,~5,6,")
    assert anchors(cfg, dialect=dialect) == [1, 2, 3, 4]
    assert "anchors has 6 values for num=2; the last 2 are ignored" in notes(cfg, dialect=dialect)
    assert not notes(two_anchors(tmp_path, "anchors=1,2,~3,4,"), dialect=dialect)


@pytest.mark.parametrize(("section", "owner"), [("implicit_cat", "YOLOR"), ("odla", "NVDLA")])
def test_a_section_of_another_fork_is_not_taken_for_a_typo(section, owner, tmp_path):
    message = refusal(write(tmp_path, f"[{section}]"))
    assert owner in message and "Did you mean" not in message


def test_every_unsupported_section_is_listed_at_once(tmp_path):
    message = refusal(write(tmp_path, "[gru] [convolutinal] [contrastive] [dwt]"))
    for cause in ("[gru] is recurrent", "Did you mean convolutional?", "training aid", "[dwt]"):
        assert cause in message


@pytest.mark.parametrize("text", ["", "#only\n", "[maxpool]\n", "[net]\nwidth=4\n", "[net]\n[maxpool\n"])
def test_text_that_is_no_network(text, tmp_path):
    (cfg := tmp_path / "m.cfg").write_text(text)
    assert "m.cfg" in refusal(cfg)


@pytest.mark.parametrize("text", ["a\nb c\n", "\ufeffa\r\nb c\r\n\r\n", " a\t\rb c"])
def test_names_as_people_save_them(text, tmp_path):
    cfg = write(tmp_path, "[avgpool] [softmax]", (2, 1, 1))
    cfg.with_suffix(".names").write_bytes(text.encode())
    assert convchain.load(cfg).names == ("a", "b c")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"a\n\nb\n", "line 2"),
        (b"caf\xe9\nb\n", "UTF-8"),
        ("a\nb".encode("utf-16"), "UTF-16"),
        (b"a\n", "1 names"),
    ],
)
def test_names_that_could_mislabel_are_refused(content, cause, tmp_path):
    cfg = write(tmp_path, "[avgpool] [softmax]", (2, 1, 1))
    cfg.with_suffix(".names").write_bytes(content)
    assert cause in refusal(cfg)
