# The manual as a site, which Zensical builds: `make docs`. It loads nothing from any other host.
site_name: Dissonance
site_description: How far is a vision model from people?
strict: true
# `make docs` copies the pages here in the repository's layout, so the same links work in both.
docs_dir: build/manual
exclude_docs: |
  *.py
  __pycache__/
extra_css: [docs/site.css]
extra:
  generator: false

validation:
  invalid_links: true
  invalid_link_anchors: true

theme:
  variant: classic
  font: false
  palette:
    primary: white
    accent: deep orange
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

nav:
  - Home: README.md
  - Start:
      - docs/installing.md
      - docs/scorecard.md
      - docs/your-data.md
      - docs/run-a-study.md
  - Guides:
      - docs/notebook.md
      - docs/choosing.md
      - docs/reanalysing.md
      - docs/collecting.md
      - docs/deploying.md
      - docs/clusters.md
  - Explanation:
      - docs/measures.md
      - docs/shapley.md
      - docs/further-questions.md
      - docs/concepts.md
      - docs/judgments.md
      - docs/similarity.md
      - docs/grid.md
      - docs/causality.md
      - docs/papers.md
  - Reference:
      - docs/studies.md
      - docs/importing.md
      - docs/models.md
      - docs/study-server.md
      - docs/python.md
      - docs/tables.md
      - docs/limits.md
      - docs/benchmarks.md
      - docs/glossary.md
  - Project:
      - CHANGELOG.md
      - CONTRIBUTING.md
