# Within a section the order is that of the files, so a new page needs no entry here. A new folder does.
website:
  sidebar:
    contents:
      - text: Home
        href: index.ipynb
      - 00_start.ipynb
      - section: The method
        contents:
          - auto: "/0[1-9]_*.ipynb"
      - section: Case studies
        contents: case_studies/*.ipynb
      - section: Guides
        contents: guides/*.ipynb
      - section: Benchmarks
        contents: benchmarks/*.ipynb
      - section: Reference
        contents: reference/*.ipynb
      - section: Internals
        contents:
          - section: Utilities
            contents: internals/01_util/*.ipynb
          - section: The domain
            contents: internals/02_domain/*.ipynb
          - section: The table
            contents: internals/03_table/*.ipynb
          - section: Models
            contents: internals/04_models/*.ipynb
          - section: Preprocessing steps
            contents: internals/04_models/11_steps/*.ipynb
          - section: Mappings
            contents: internals/04_models/13_mappings/*.ipynb
          - section: Reading each family
            contents: internals/04_models/18_readers/*.ipynb
          - section: The causal model
            contents: internals/05_scm/*.ipynb
          - section: The problem
            contents: internals/06_problem/*.ipynb
          - section: Diagnosis
            contents: internals/07_diagnosis/*.ipynb
          - section: Searching
            contents: internals/08_search/*.ipynb
          - section: The exact search
            contents: internals/08_search/02_exact/*.ipynb
          - section: The general search
            contents: internals/08_search/10_general/*.ipynb
          - section: Plans
            contents: internals/09_plans/*.ipynb
          - section: Datasets
            contents: internals/10_datasets/*.ipynb
          - section: Evaluation
            contents: internals/11_evaluation/*.ipynb
          - section: Plots
            contents: internals/12_plots/*.ipynb
          - section: Suggesting a domain
            contents: internals/13_suggest/*.ipynb
