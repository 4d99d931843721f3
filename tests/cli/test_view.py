import io
import json
import shutil
import wave

import numpy as np
import pytest
from PIL import Image

from streamshard.tar.shard_writer import ShardWriter

MARKUP = '\n</pre><img src=x onerror="document.title=1"><script>document.title=1</script> é &amp;'
CHROMIUM_ARGUMENTS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
]


def create_wav():
    with wave.open(stream := io.BytesIO(), "wb") as wav_file:
        wav_file.setparams((1, 2, 8000, 0, "NONE", ""))
        wav_file.writeframes(bytes(8000))
    return stream.getvalue()


def test_page_describes_image_that_has_no_8_bit_form(cli, tmp_path):
    with ShardWriter(tmp_path / "%d.tar") as writer:
        writer.write({"__key__": "a", "tiff": Image.fromarray(np.array([[0.5, 900]], np.float32))})
    assert cli("view . -o page.html").status == 0
    assert "float32 (1, 2), from 0.5 to 900.0" in (tmp_path / "page.html").read_text()


def test_page_renders_media_and_plots_and_escapes_text(cli, tmp_path):
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("there is no chromium on PATH")
    from playwright.sync_api import sync_playwright

    with ShardWriter(tmp_path / "<i>-%d.tar", maxcount=4) as writer:
        writer.write({"__key__": "<b>key", "txt": MARKUP, "<u>": b"x", "jpg": b"<b>junk", "wav": create_wav()})
        for number in range(11):
            image, array = np.full((300, 600, 3), 20 * number, np.uint8), np.zeros((2, 3), np.float32)
            writer.write({"__key__": f"{number}", "png": image, "npy": array, "npz": {"a": array}, "cls": number // 7})
    (tmp_path / "<i>.classes.json").write_text(json.dumps(["<s>cat", "dog"]))
    assert cli("view . -o page.html --samples 6").status == 0
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_ARGUMENTS).new_page()
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "page.html").as_uri())
        page.locator("audio").evaluate(
            "a => a.readyState || new Promise(done => a.onloadedmetadata = a.onerror = done)"
        )
        assert page.locator("audio").evaluate("audio => audio.duration") == 0.5
        assert page.locator("img").evaluate_all("all => all.map(image => image.naturalWidth)") == [256] * 5
        assert page.locator("h3").all_inner_texts() == ["<b>key", "0", "3", "4", "7", "8"]
        texts = set(page.locator("pre").all_text_contents())
        assert {MARKUP, "float32 (2, 3)", '{"a": "float32 (2, 3)"}', "0 (<s>cat)", "1 (dog)"} <= texts
        assert "<b>junk" in page.locator(".fault").inner_text()
        assert page.locator("script, u, s, h1 *, h3 *").count() == 0 and page.title() == "<i>-0.tar to <i>-2.tar"
        classes = page.locator("figure", has_text="Classes by shard").locator("rect title").all_text_contents()
        assert classes == ["<i>-0.tar, 0 (<s>cat): 3", "<i>-1.tar, 0 (<s>cat): 4", "<i>-2.tar, 1 (dog): 4"]
        assert page.locator("svg").count() == 5
        assert [url for url in requests if not url.startswith("data:")] == [page.url]
