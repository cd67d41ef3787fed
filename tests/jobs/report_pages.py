"""Run a job with a report, and read the page back as a tree."""

import base64
import io
from html.parser import HTMLParser
from pathlib import Path
from xml.etree.ElementTree import TreeBuilder, fromstring

import numpy as np
from matplotlib.image import imread

_VOID_TAGS = ("img", "meta", "link")


def text_of(element):
    return " ".join("".join(element.itertext()).split())


def content_of(image):
    return base64.b64decode(image.get("src").partition(",")[2], validate=True)


class Page(HTMLParser):
    """Fails on tags that do not nest."""

    def __init__(self, source):
        super().__init__()
        self.source, self._builder = source, TreeBuilder()
        self.feed(source)
        self.root = self._builder.close()

    def handle_starttag(self, tag, attributes):
        self._builder.start(tag, dict(attributes))
        if tag in _VOID_TAGS:
            self._builder.end(tag)

    def handle_endtag(self, tag):
        assert self._builder.end(tag).tag == tag

    def handle_data(self, data):
        self._builder.data(data)

    @property
    def sections(self):
        return {section.get("id"): section for section in self.root.iter("section")}

    @property
    def headlines(self):
        return {text_of(card[0]): text_of(card[1]) for card in self.root.find(".//dl[@class='headlines']")}

    def text(self, section=None):
        return text_of(self.root.find("body") if section is None else self.sections[section])

    def table(self, section):
        """The rows below the heads."""
        tables = self.sections[section].iter("table")
        return [[text_of(cell) for cell in row] for table in tables for row in table[1:]]

    def verdicts(self):
        return [text_of(line) for line in self.root.iterfind(".//p[@class='verdict']")]

    def plot_words(self, section):
        plots = [fromstring(content_of(image)) for image in self.sections[section].iter("img")]
        return [text_of(text) for plot in plots for text in plot.iterfind(".//{*}text")]

    def pictures(self):
        """Each as height × width × 3 bytes."""
        images = self.sections["examples"].iter("img")
        return [np.rint(255 * imread(io.BytesIO(content_of(image)))[..., :3]) for image in images]


def page_of(job, *sources, **options):
    """Writes into the working directory."""
    result = job(*sources, report="page.html", **options)
    return result, Page(Path("page.html").read_text("utf-8"))
