"""Runs docs/service.md from top to bottom, on some real photos and with the default backbone."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

from PIL import Image

import pyzsl

PAGE = (Path(__file__).parents[1] / "docs" / "service.md").read_text("utf-8")


def lay_out(birds, folder):
    for own in sorted((birds / "train").iterdir())[::2]:
        (target := folder / "birds" / "train" / own.name).mkdir(parents=True)
        for photo in pyzsl.list_photos(own)[:5]:
            shutil.copyfile(photo, target / photo.name)
    shutil.copyfile(birds / "attributes.csv", folder / "birds" / "attributes.csv")
    shutil.copyfile(pyzsl.list_photos(birds / "test" / own.name)[0], folder / "photo.jpg")
    (new := folder / "new" / "Cerulean Warbler").mkdir(parents=True)
    warblers = next((birds / "test").glob("Cerulean*"))
    for photo in pyzsl.list_photos(warblers)[:3]:
        shutil.copyfile(photo, new / photo.name)
    return own.name, pyzsl.list_photos(warblers)[3:]


def wait_for(server, port):
    for _ in range(1200):
        assert server.poll() is None
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.1)
    raise TimeoutError


def test_the_page_ends_in_a_service_that_needs_no_network(real_data, tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    blocks = re.findall(r"```(?:python|sh)\n(.*?)```", PAGE.replace("8000", str(port)), re.DOTALL)
    train, export, service, start, ask, update = blocks
    name, warblers = lay_out(real_data / "birds", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    exec(train, {})
    subprocess.run(export, shell=True, check=True)
    shutil.rmtree("model"), shutil.rmtree("birds"), shutil.rmtree("cache")
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    Path("service.py").write_text(service)

    def answer():
        return json.loads(subprocess.run(ask, shell=True, check=True, capture_output=True).stdout)

    with subprocess.Popen(start.split(), env=offline) as server:
        try:
            wait_for(server, port)
            found = answer()
            assert (name in found["top"], len(found["top"])) == (True, 3)
            assert found["label"] == next(iter(found["top"]))
            Image.new("RGB", (200, 200), "white").save("photo.jpg")
            assert answer() == {"label": None, "top": {}}
            Path("photo.jpg").write_text("no photo")
            assert "is damaged" in answer()["detail"]
        finally:
            server.terminate()
    subprocess.run(update, shell=True, check=True, env=offline)
    model = pyzsl.load("shipped")
    assert "Cerulean Warbler" in model.classes_[model.seen_]
    assert (model.predict(warblers) == "Cerulean Warbler").mean() > 0.7
