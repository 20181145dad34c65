project:
  type: website

format:
  html:
    theme: [cosmo, theme.scss]
    css: styles.css
    toc: true
    code-copy: true
    grid:
      body-width: 960px
    html-math-method: mathml # needs no script from another host
    format-links: false
    lightbox: true
    include-after-body: search.html
    include-in-header:
      text: <link rel="icon" href="data:,"> <!-- or the browser asks for one, and logs a 404 -->

filters: [readme.lua]

website:
  search: true
  page-navigation: true
  navbar:
    background: primary
  sidebar:
    style: floating
    collapse-level: 1

metadata-files: [nbdev.yml, sidebar.yml]
