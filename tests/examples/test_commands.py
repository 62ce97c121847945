"""The command examples, each run as it is inside a real guest, on real models."""

import io
import re
import shutil
from pathlib import Path

import pytest
from PIL import Image, ImageDraw

from tests.support.hub import MINILM, RERANKER, SMOL, VISION, snapshot
from tests.support.scripts import open_host
from tests.support.tiny_models import edit_json


def vision_model(directory):
    """The real one, but looking at an image once, not also at each of up to 16 tiles."""
    for file in snapshot(VISION).iterdir():
        if file.name == "preprocessor_config.json":
            edit_json(Path(shutil.copy(file, directory)), do_image_splitting=False)
        else:
            (directory / file.name).symlink_to(file)
    return directory


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    models = {
        "llama2-chat": snapshot(SMOL),
        "all-minilm-l6-v2": snapshot(MINILM),
        "reranker": snapshot(RERANKER),
        "vision": {"path": vision_model(tmp_path_factory.mktemp("vision")), "threads": 1},
    }
    with open_host(tmp_path_factory.mktemp("examples"), models) as opened:
        yield opened


def test_completion_continues_its_prompt(host):
    prompt = "The three primary colours are red,"
    printed = host.example("completion", *prompt.split())
    assert printed.startswith(prompt)
    assert re.search(r"\w", printed.removeprefix(prompt))


def test_streaming_answers(host):
    assert "Paris" in host.example("streaming", "What is the capital of France? Just its name.")


def test_chat_remembers(host):
    printed = host.example("chat", stdin=b"My name is Ada.\nWhat is my name?\n")
    assert "Ada" in printed.split("\n", 1)[1]


def test_sampling_shows_the_banned_word_only_among_the_alternatives(host):
    rows = [line.split("likeliest:") for line in host.example("sampling").splitlines()]
    assert not any("blue" in chosen for chosen, _ in rows)
    assert [len(re.findall(r"\d%", others)) for _, others in rows] == [3] * 8


def test_structured_answers(host):
    person, choice, year = host.example("structured").splitlines()
    assert person == "Person(name='Marie Curie', city_of_birth='Warsaw', year_of_birth=1867)"
    assert choice == "Yes"
    assert re.fullmatch(r"1[89]\d\d", year)


def test_tools_are_called(host):
    assert "temperature({'city': 'Lisbon'})" in host.example("tools")


def test_images_are_seen(host):
    image, file = Image.new("RGB", (256, 256), "white"), io.BytesIO()
    ImageDraw.Draw(image).ellipse((48, 48, 208, 208), fill="red")
    image.save(file, "PNG")
    question = "What colour is the circle? Answer in one word."
    assert "red" in host.example("images", question, stdin=file.getvalue()).lower()


@pytest.mark.parametrize("models", [["all-minilm-l6-v2"], ["all-minilm-l6-v2", "reranker"]])
def test_semantic_search_finds_a_text_by_its_meaning(host, models):
    score, best = host.example("semantic-search", models=models).split(maxsplit=1)
    assert best.startswith("Knead the dough")
    assert (0 < float(score) < 1) == (len(models) == 1)


def test_the_decoding_loop_keeps_its_rule(host):
    printed = host.example("decoding-loop")
    assert len(printed) > 40
    assert "e" not in printed.lower()


def test_beam_search_answers(host):
    assert host.example("beam-search") == "The capital of France is Paris.\n"


def test_best_of_n_sorts_different_answers(host):
    rows = [line.split(maxsplit=1) for line in host.example("best-of-n").splitlines()]
    scores = [float(score) for score, _ in rows]
    assert scores == sorted(scores, reverse=True)
    assert len({answer for _, answer in rows}) == 6


def test_classification_tells_praise_from_blame(host):
    labels = [line.split()[0] for line in host.example("classification").splitlines()]
    assert labels == ["positive", "negative"]
