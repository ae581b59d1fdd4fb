"""Gives the site the repository's layout, so that one link works in both, and keeps other hosts out of its pages."""

import logging
import re
from pathlib import Path

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[2]
PUBLISHED = ["*.md", "docs/**/*.md", "docs/images/*", "docs/tools/*.css", "examples/*/*.*"]
# What a browser fetches by itself. A link that the reader may follow is no such thing.
FROM_ANOTHER_HOST = re.compile(r"""(?:\bsrc=|<link[^>]*\bhref=|url\(|@import\s)["']?((?:https?:)?//[^"')\s>]+)""")

log = logging.getLogger("mkdocs.hooks")


def on_files(files, config):
    theme = [file for file in files if file.src_dir != config.docs_dir]
    paths = [path.relative_to(ROOT).as_posix() for pattern in PUBLISHED for path in ROOT.glob(pattern)]
    return Files([*theme, *(File(path, str(ROOT), config.site_dir, config.use_directory_urls) for path in paths)])


def on_post_build(config):
    for path in Path(config.site_dir).rglob("*"):
        if path.suffix in (".html", ".css", ".svg"):
            for address in FROM_ANOTHER_HOST.findall(path.read_text(encoding="utf-8")):
                log.warning("%s loads %s from another host", path, address)
