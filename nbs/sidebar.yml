# Within a section the order is that of the files, so a new page needs no entry here.
website:
  sidebar:
    contents:
      - text: Home
        href: index.ipynb
      - 00_start.ipynb
      - section: The method
        contents: "0[1-9]_*.ipynb"
      - section: Case studies
        contents: case_studies/*.ipynb
      - section: Guides
        contents: guides/*.ipynb
      - section: Benchmarks
        contents: benchmarks/*.ipynb
      - section: Reference
        contents: reference/*.ipynb
      - section: Internals
        contents: internals
