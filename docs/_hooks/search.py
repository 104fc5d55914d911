"""A MkDocs hook that makes the theme's search find flags, and work when opened from the disk.

A page on the disk may load scripts, but may neither fetch a file nor start a worker from one. The
theme's own remedy loads code from another host. So the index and the worker are written as scripts.
"""

import json
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.plugins import event_priority

_SCRIPT = "search/worker.js"
_WORKER = r"""
const searchWorker = URL.createObjectURL(new Blob([%s], { type: "text/javascript" }));
window.Worker = class extends Worker {
  constructor(address) {
    super(location.protocol === "file:" ? searchWorker : address);
  }

  // In a query, a leading dash would mean "without this word", and an inner one would split the
  // word. The worker reads a query twice, so the inner one is escaped twice.
  postMessage({ type, data }) {
    if (typeof data === "string") {
      data = data.replace(/(^|\s)-+/g, "$1").replaceAll("-", String.raw`\\\-`);
    }
    super.postMessage({ type, data });
  }
};
"""


def on_config(config: MkDocsConfig) -> MkDocsConfig:
    config.extra["polyfills"] = [_SCRIPT]  # The theme loads these ahead of its own script.
    return config


@event_priority(-100)  # after the search plugin has written the index
def on_post_build(config: MkDocsConfig) -> None:
    site = Path(config.site_dir)
    index = (site / "search" / "search_index.json").read_text(encoding="utf-8")
    (site / "search" / "search_index.js").write_text(f"var __index = {index}", encoding="utf-8")
    [worker] = site.glob("assets/javascripts/workers/search.*.min.js")
    source = json.dumps(worker.read_text(encoding="utf-8"))
    (site / _SCRIPT).write_text(_WORKER % source, encoding="utf-8")
