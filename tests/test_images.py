import base64
import io
import json
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import cache

import families
import pyarrow
import pyarrow.parquet
import pytest
import tiny
import transformers
from PIL import Image

from qconvert import QconvertError
from qconvert.calibration.bundled_images import calibration_image_rows
from qconvert.calibration.data.images import Picture
from qconvert.calibration.data.rows import Row, image_row
from qconvert.calibration.data.sources import read_rows
from qconvert.calibration.image_probes import choice_tokens, image_probes, probe_sample
from qconvert.calibration.image_samples import image_sample, load_processor
from qconvert.calibration.sample import ImageSample
from qconvert.calibration.tokens import load_tokenizer, prompt_tokens, tokenize
from qconvert.checkpoint.read import has_processor, open_checkpoint

RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)
# As LLaVA's and the first SmolVLM's: a plain string gives an empty turn.
PARTS_ONLY = (
    "{% for m in messages %}[{{ m.role }}]{% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% elif part.type == 'image' %}<image>{% endif %}"
    "{% endfor %}{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def flat(colour=RED, size=(64, 48)):
    return Picture("flat.png", encoded(Image.new("RGB", size, colour)))


def summary(row):
    """Each message, with the colour of each image in its place."""
    texts = [turn["content"] for turn in row.messages] or [row.text]
    for picture in reversed(row.images):
        name = {RED: "{red}", BLUE: "{blue}"}[picture.open().getpixel((0, 0))]
        text = texts[picture.turn]
        texts[picture.turn] = text[: picture.offset] + name + text[picture.offset :]
    return texts


def user(*parts):
    content = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
    return {"messages": [{"role": "user", "content": content}]}


@pytest.fixture
def rows_of(tmp_path):
    (tmp_path / "red.png").write_bytes(flat(RED).source)
    (tmp_path / "blue.png").write_bytes(flat(BLUE).source)

    def read(record):
        (tmp_path / "data.jsonl").write_text(json.dumps(record))
        return read_rows(tmp_path / "data.jsonl", 9)

    return read


@pytest.fixture(scope="module")
def vision(tmp_path_factory):
    @cache
    def make(family):
        checkpoint = open_checkpoint(families.make_family(tmp_path_factory.mktemp(family), family))
        return load_processor(checkpoint, False), checkpoint

    return make


def copied(checkpoint, folder, files):
    """With these files replaced, or removed if None."""
    shutil.copytree(checkpoint.location.root, folder / "copy")
    for name, content in files.items():
        (folder / "copy" / name).unlink(missing_ok=True)
        if content is not None:
            (folder / "copy" / name).write_text(content)
    return open_checkpoint(folder / "copy")


def outline(sample, processor):
    """The sample's text, with * for each run of image tokens."""
    pieces = zip(sample, sample.is_image, [False, *sample.is_image], strict=False)
    decode = processor.tokenizer.decode
    return "".join("*" if now else decode([t]) for t, now, before in pieces if not (now and before))


DATA_URI = "data:image/png;base64," + base64.b64encode(flat().source).decode()
LLAVA = [{"from": "human", "value": "<image>\nWhat?"}, {"from": "gpt", "value": "Red."}]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (user({"type": "image", "image": "red.png"}, "What?"), ["{red}What?"]),
        (user("Is", {"type": "image", "path": "red.png"}, "red?"), ["Is{red}red?"]),
        (user("What?", {"type": "image", "url": DATA_URI}), ["What?{red}"]),
        (user({"type": "image_url", "image_url": {"url": DATA_URI}}), ["{red}"]),
        (user({"type": "image_url", "image_url": "blue.png"}, "<image>"), ["{blue}<image>"]),
        (
            user({"type": "image"}, "or", {"type": "image"}) | {"images": ["red.png", "blue.png"]},
            ["{red}or{blue}"],
        ),
        ({"conversations": LLAVA, "image": "red.png"}, ["{red}What?", "Red."]),
        ({"conversations": LLAVA, "image": None}, ["<image>\nWhat?", "Red."]),
        ({"system": "Hi", "question": "What?", "Image": "red.png"}, ["Hi", "{red}What?"]),
        ({"file_name": "red.png", "text": "Red."}, ["{red}Describe this image.", "Red."]),
        ({"file_name": "a.py", "text": "pass"}, ["pass"]),
        ({"image": "red.png", "label": 3}, ["{red}Describe this image."]),
    ],
)
def test_every_way_of_naming_an_image_keeps_its_place(rows_of, record, expected):
    assert list(map(summary, rows_of(record))) == [expected]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"image": "https://images.invalid/a.png"}, "does not fetch"),
        ({"image": "gone.png"}, r"line 1 names the image gone\.png, which does not exist"),
        ({"image": "A" * 9000}, "does not exist"),
        ({"image": "data:image/png;base64,A"}, "not valid base64"),
        ({"image": 7}, "neither a path"),
        ({"conversations": LLAVA, "images": ["red.png", "blue.png"]}, "places for 1 image"),
        (user({"type": "video", "path": "red.png"}), "other than text, images and audio"),
    ],
)
def test_a_badly_named_image_is_refused_when_read(rows_of, record, cause):
    with pytest.raises(QconvertError, match=cause):
        rows_of(record)


def test_images_in_csv_and_parquet(rows_of, tmp_path):
    (tmp_path / "a.csv").write_text('images,prompt\n"[""red.png"", ""blue.png""]",Same?\n')
    assert summary(*read_rows(tmp_path / "a.csv", 9)) == ["{red}{blue}Same?"]
    cells = [{"bytes": flat().source, "path": "gone.png"}, {"bytes": None, "path": "blue.png"}]
    records = [user({"type": "image", "text": None}, "What?") | {"image": cell} for cell in cells]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    rows = read_rows(tmp_path / "a.parquet", 9)
    assert list(map(summary, rows)) == [["{red}What?"], ["{blue}What?"]]


def test_a_hub_data_set_gives_its_own_images_and_no_local_file(monkeypatch, rows_of, tmp_path):
    records = [{"image": Image.new("RGB", (900, 600), RED)}, {"image": str(tmp_path / "red.png")}]
    monkeypatch.setattr("datasets.load_dataset", lambda *_, **__: {"train": records})
    assert summary(*read_rows("org/data", 1)) == ["{red}Describe this image."]
    with pytest.raises(QconvertError, match="does not hold it"):
        read_rows("org/data", 2)


def test_a_folder_alternates_texts_and_images_of_every_format(tmp_path):
    names = ["a.BMP", "b.gif", "c.JPG", "d.png", "e.tiff", "f.webp"]
    for name in names:
        Image.new("RGB", (40, 40), "white").save(tmp_path / name)
    for name in ("x.txt", "y.txt", "README.md", ".hidden.png"):
        (tmp_path / name).write_text(name)
    rows = read_rows(tmp_path, 99)
    assert [row.text for row in rows[:4]] == ["x.txt", "", "y.txt", ""]
    pictures = [picture for row in rows for picture in row.images]
    assert [picture.source.name for picture in pictures] == names
    assert {picture.open().getpixel((0, 0)) for picture in pictures} == {WHITE}
    assert read_rows(tmp_path / "a.BMP", 9) == [rows[1]]


def test_an_image_that_a_row_names_is_not_read_twice(rows_of, tmp_path):
    rows_of({"image": "./red.png", "prompt": "What?"})
    found = list(map(summary, read_rows(tmp_path, 9)))
    assert found == [["{red}What?"], ["{blue}Describe this image."]]


@pytest.mark.parametrize(
    ("mode", "value", "options", "expected"),
    [
        ("L", 100, {}, (100, 100, 100)),
        ("1", 1, {}, WHITE),
        ("P", RED, {}, RED),
        ("P", RED, {"transparency": 0}, WHITE),
        ("RGBA", (0, 0, 0, 0), {}, WHITE),
        ("LA", (0, 255), {}, (0, 0, 0)),
        ("I;16", 25800, {}, (100, 100, 100)),
        ("I;16B", 25800, {"kind": "TIFF"}, (100, 100, 100)),
        ("F", 0.5, {"kind": "TIFF"}, (127, 127, 127)),
        ("CMYK", (0, 255, 255, 0), {"kind": "TIFF"}, RED),
    ],
)
def test_every_mode_looks_as_it_does_in_a_viewer(mode, value, options, expected):
    picture = Picture("a", encoded(Image.new(mode, (40, 40), value), **options))
    assert picture.open().getpixel((0, 0)) == expected


def test_a_photo_is_turned_upright_and_scaled_down():
    exif = Image.Exif()
    exif[0x0112] = 6  # the camera was on its side
    photo = encoded(Image.new("RGB", (2048, 1024)), "JPEG", exif=exif)
    assert Picture("a.jpg", photo).open().size == (256, 512)


def test_a_damaged_or_huge_image_is_named(monkeypatch):
    whole = encoded(Image.radial_gradient("L"))
    for content in (b"", b"<html>", whole[: len(whole) // 2]):
        with pytest.raises(QconvertError, match=r"a\.png cannot be read as an image"):
            Picture("a.png", content).open()
    for limit in (60_000, 100):  # Pillow only warns up to twice its limit
        monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", limit)
        with pytest.raises(QconvertError, match=r"a\.png has more than .* pixels"):
            Picture("a.png", whole).open()


def test_reading_rows_imports_nothing_heavy(rows_of, tmp_path):
    code = (
        "import sys; from qconvert.calibration import image_samples, tokens;"
        "from qconvert.calibration.data import sources;"
        "assert len(sources.read_rows(sys.argv[1], 9)) == 2;"
        "assert not {'torch', 'transformers', 'PIL'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)


def test_the_bundled_images_repeat_exactly_and_none_is_a_probe():
    def thumbnails(rows):
        return [row.images[0].open().resize((16, 16)).tobytes() for row in rows]

    rows, probes = calibration_image_rows(99), [probe.row for probe in image_probes()]
    drawn = thumbnails(rows)
    assert thumbnails(calibration_image_rows(7)) == drawn[:7]
    assert len({*drawn, *thumbnails(probes)}) == len(rows) + len(probes) == 36
    assert set(drawn[0]) == {255}
    assert len({row.messages[0]["content"] for row in rows[:5]}) == 5
    assert len({row.images[0].open().size for row in probes}) == 1


@pytest.mark.parametrize(
    ("family", "image", "inputs"),
    [
        ("qwen2_5_vl", "<|vision_start|>*<|vision_end|>", {"image_grid_thw", "mm_token_type_ids"}),
        ("qwen3_vl", "<|vision_start|>*<|vision_end|>", {"image_grid_thw", "mm_token_type_ids"}),
        ("gemma3", "\n\n<start_of_image>*<end_of_image>\n\n", {"token_type_ids"}),
        (
            "idefics3",
            "<fake_token_around_image><global-img>*<fake_token_around_image>",
            {"pixel_attention_mask"},
        ),
        ("llava", "*", set()),
    ],
    ids=lambda value: value if value in families.VISION else "",
)
def test_samples_of_each_family(vision, monkeypatch, family, image, inputs):
    processor, checkpoint = vision(family)
    spelled = "".join(families.TOKENS[family][0].values())
    pictures = (flat(size=(5000, 1)), replace(flat(size=(1, 1)), offset=len(spelled) + 2))
    row = replace(image_row(flat(), f"{spelled}or?", "No. " * 50), images=pictures)
    whole = image_sample(row, processor, checkpoint, 999)
    gap = " " * len(families.TOKENS[family][0])
    request = f"{image}{gap}or{image}?"
    assert outline(whole, processor) == f"<s>[user]{request}</s>[assistant]{'No. ' * 50}</s>"
    assert set(whole.inputs) == {"pixel_values", *inputs}

    (cut,) = tokenize([row], processor.tokenizer, checkpoint, 1, 8, processor)
    assert isinstance(cut, ImageSample) and cut == whole[: len(cut)]
    assert sum(cut.is_image) == sum(whole.is_image)
    assert cut.is_image[-9:] == [True] + [False] * 8
    assert cut.inputs["pixel_values"].equal(whole.inputs["pixel_values"])
    for key in inputs & {"mm_token_type_ids", "token_type_ids"}:
        assert cut.inputs[key].shape == (1, len(cut))
        assert cut.inputs[key].equal(whole.inputs[key][:, : len(cut)])

    # With no template, or one that knows only text, the image's token is written for it.
    asked = replace(row, messages=row.messages[:1])
    monkeypatch.setattr(processor, "chat_template", None)
    for template, expected in [
        (None, f"User: {request}\n\nAssistant: It is"),
        (tiny.TEMPLATE, f"<s>[user]{request}</s>[assistant]It is"),
    ]:
        monkeypatch.setattr(processor.tokenizer, "chat_template", template)
        sample = image_sample(asked, processor, checkpoint, 1, lead="It is")
        assert outline(sample, processor) == expected


def test_the_start_token_is_not_doubled(vision):
    _, checkpoint = vision("llava")
    processor = load_processor(checkpoint, False)
    processor.tokenizer.add_bos_token = True
    start = processor.tokenizer.bos_token_id
    assert image_sample(image_row(flat()), processor, checkpoint, 99).count(start) == 1
    processor.chat_template = processor.tokenizer.chat_template = None
    assert image_sample(image_row(flat()), processor, checkpoint, 99).count(start) == 1


def test_processors_that_tile_are_held_to_the_fewest_tiles(vision, monkeypatch):
    def tiles(processor, checkpoint):
        row = image_row(flat(size=(500, 400)))
        held = image_sample(row, processor, checkpoint, 9).inputs["pixel_values"]
        free = processor.image_processor([row.images[0].open()], return_tensors="pt")
        return [pixels.shape[:-3].numel() for pixels in (free["pixel_values"], held)]

    processor, checkpoint = vision("idefics3")
    monkeypatch.setattr(processor.image_processor.size, "longest_edge", 448)
    assert tiles(processor, checkpoint) == [17, 1]

    processor, checkpoint = vision("llava")
    tiler = transformers.LlavaNextImageProcessor(
        size={"shortest_edge": 56}, crop_size=56, image_grid_pinpoints=[[56, 112], [168, 168]]
    )
    processor = transformers.LlavaNextProcessor(tiler, processor.tokenizer, patch_size=14)
    assert tiles(processor, checkpoint) == [10, 3]


def test_the_limits_of_the_decoder_hold_for_images(vision):
    processor, checkpoint = vision("llava")
    rows = [image_row(flat(), "Why? " * 40), Row("text " * 40)]

    def lengths(**changes):
        config = checkpoint.config | {"text_config": checkpoint.config["text_config"] | changes}
        model = replace(checkpoint, config=config)
        return list(map(len, tokenize(rows, processor.tokenizer, model, 9, 99, processor)))

    assert lengths(max_position_embeddings=40) == [40, 40]
    with pytest.raises(QconvertError, match=r"flat\.png needs 23 tokens"):
        lengths(max_position_embeddings=20)
    with pytest.raises(QconvertError, match="has only 200"):
        lengths(vocab_size=200)
    with pytest.raises(QconvertError, match=r"holds images \(flat\.png\), but .* takes none"):
        tokenize(rows, processor.tokenizer, checkpoint, 9, 99)


def test_a_template_that_is_the_processors_alone_and_takes_only_parts(vision, tmp_path):
    template = json.dumps({"chat_template": PARTS_ONLY})
    files = {"chat_template.jinja": None, "chat_template.json": template}
    checkpoint = copied(vision("llava")[1], tmp_path, files)
    tokenizer, processor = load_tokenizer(checkpoint, False), load_processor(checkpoint, False)
    row = image_row(flat(), "Why?", "So.")
    asked = Row(messages=row.messages[:1])
    assert tokenizer.decode(prompt_tokens(asked, tokenizer)) == "[user]Why?[assistant]"
    text, image = tokenize([replace(row, images=()), row], tokenizer, checkpoint, 9, 99, processor)
    assert tokenizer.decode(text) == "[user]Why?[assistant]So."
    assert outline(image, processor) == "[user]*Why?[assistant]So."


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "has no image processor"), ("{", "processor .* does not load")]
)
def test_missing_or_damaged_processor_files(vision, tmp_path, content, cause):
    checkpoint = copied(vision("qwen2_5_vl")[1], tmp_path, {"preprocessor_config.json": content})
    assert has_processor(checkpoint) == bool(content)
    with pytest.raises(QconvertError, match=cause):
        load_processor(checkpoint, False)


@pytest.mark.parametrize("has_words", [False, True])
def test_a_probe_ends_where_its_choices_part(vision, has_words):
    _, checkpoint = vision("llava")
    processor = load_processor(checkpoint, False)
    tokenizer, probes = processor.tokenizer, image_probes()
    if has_words:
        tokenizer.add_tokens([f" {word}" for probe in probes for word in probe.choices])
    for probe in probes:
        sample, tokens = probe_sample(probe, processor, checkpoint), choice_tokens(probe, tokenizer)
        assert probe.answer in probe.choices and len(set(tokens)) == len(probe.choices)
        for choice, token in zip(probe.choices, tokens, strict=True):
            ending = f"[assistant]{probe.lead} {choice if has_words else choice[0]}"
            assert tokenizer.decode([*sample, token]).endswith(ending)
