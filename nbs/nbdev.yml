project:
  output-dir: _docs

website:
  title: "acbfi"
  site-url: "/"
  description: "Causal recourse for tabular models: why a model said no, and the cheapest way to yes"
  repo-branch: main
  repo-url: ""

format-links:
  - html
  - format: commonmark
    text: Markdown
