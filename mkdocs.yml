# `make docs` builds the manual into build/site.
site_name: cpu-tbe
site_dir: build/site
use_directory_urls: false
hooks: [docs/tools/mkdocs_hooks.py]
extra_css: [docs/tools/site.css]

theme:
  name: readthedocs
  highlightjs: false  # it would come from another host, so Pygments colours the code instead

markdown_extensions:
  - codehilite: {noclasses: true, guess_lang: false}
  - toc: {permalink: true}

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

not_in_nav: /examples/

nav:
  - Home: README.md
  - docs/getting-started.md
  - Guides:
      - docs/guides/bring-a-model.md
      - docs/guides/checkpoints.md
      - docs/guides/quality.md
      - docs/guides/serve.md
      - docs/guides/keep-fresh.md
      - docs/guides/online-learning.md
      - docs/guides/keys.md
      - docs/guides/recommend.md
      - docs/guides/search.md
      - docs/guides/score-files.md
      - docs/guides/scale.md
      - docs/guides/troubleshoot.md
  - Reference:
      - docs/reference/python.md
      - docs/reference/model-config.md
      - docs/reference/commands.md
      - docs/reference/settings.md
      - docs/reference/http-api.md
      - docs/reference/routes.md
      - docs/reference/metrics.md
      - docs/formats.md
  - Project:
      - docs/performance.md
      - docs/architecture.md
      - docs/compatibility.md
      - CHANGELOG.md
      - CONTRIBUTING.md
