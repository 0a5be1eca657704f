"""The pages of `serve`, in a real Chromium."""

import shutil
from pathlib import Path

import pytest
from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait

from alambique.decide.model import load_decider
from alambique.models.resolve import resolve
from alambique.runtime.prediction import Prediction, Span
from alambique.serve import decisions, drop_in
from alambique.task.frame import Frame
from tests.serve.apps import running

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser():
    program, driver = shutil.which("chromium") or shutil.which("google-chrome"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("Chromium and its driver are not on PATH; install them with `apt install chromium chromium-driver`")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    # Root cannot start the sandbox. With no name resolved, the browser reaches nothing but the test's server.
    for flag in ("--headless", "--no-sandbox", "--disable-dev-shm-usage", "--no-proxy-server"):
        options.add_argument(flag)
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as running_browser:
        yield running_browser


def shown(browser, name, words):
    WebDriverWait(browser, 60, 0.05).until(lambda _: words in browser.find_element("id", name).text)
    return browser.find_element("id", name).text


class PointsAtTheEnd:
    def predict(self, inputs):
        (text,) = inputs
        return [
            Prediction({"city": text[-5:], "note": MARKUP}, 0.875, True, (Span("city", len(text) - 5, len(text), 0.9),))
        ]


def test_a_person_types_the_key_and_a_text_and_sees_the_answer_with_its_spans(browser):
    app = drop_in.build_app(drop_in.Student("trips", PointsAtTheEnd(), Frame()), None, ["abre-te"])
    with running(app) as client:
        browser.get(str(client.base_url))
        shown(browser, "status", "key")
        browser.find_element("id", "key").send_keys("abre-te\t")
        shown(browser, "model", "trips")
        browser.execute_script("document.getElementById('text').value = arguments[0]", f"🍵 {MARKUP} to ")
        browser.find_element("id", "text").send_keys("Belém")
        browser.find_element("tag name", "button").click()
        assert shown(browser, "status", "confidence") == "Sure, with a confidence of 87.5%"
    (mark,) = browser.find_elements("tag name", "mark")
    assert (mark.text, mark.get_attribute("data-field")) == ("Belém", "city 90.0%")
    assert MARKUP in shown(browser, "answer", "Belém") and MARKUP in shown(browser, "spans", "🍵")
    assert not browser.find_elements("tag name", "img")


def test_a_decision_models_page_shows_each_options_probability(browser):
    decider = load_decider(resolve(str(Path(__file__).parents[1] / "stored" / "format-1-models" / "decider")))
    with running(decisions.build_app(decider, "intents", [])) as client:
        browser.get(str(client.base_url))
        shown(browser, "model", "intents")
        browser.find_element("id", "state").send_keys("play jazz")
        browser.find_element("tag name", "button").click()
        assert shown(browser, "status", "confidence").startswith(decider.decide("play jazz").choice)
    assert len(browser.find_elements("tag name", "progress")) == len(decider.layout.head.options)
