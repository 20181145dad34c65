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
          - section: Expressions
            contents: internals/02_expressions/*.ipynb
          - section: The domain
            contents: internals/03_domain/*.ipynb
          - section: The table
            contents: internals/04_table/*.ipynb
          - section: Models
            contents: internals/05_models/*.ipynb
          - section: Compiled models
            contents: internals/05_models/09_compiled/*.ipynb
          - section: Preprocessing
            contents: internals/05_models/10_preprocessing/*.ipynb
          - section: Backends
            contents: internals/05_models/11_backends/*.ipynb
          - section: The scikit-learn backend
            contents: internals/05_models/11_backends/10_sklearn/*.ipynb
          - section: The ONNX backend
            contents: internals/05_models/11_backends/19_onnx/*.ipynb
          - section: The causal model
            contents: internals/06_scm/*.ipynb
          - section: The problem
            contents: internals/07_problem/*.ipynb
          - section: Diagnosis
            contents: internals/08_diagnosis/*.ipynb
          - section: Searching
            contents: internals/09_search/*.ipynb
          - section: The exact search
            contents: internals/09_search/11_exact/*.ipynb
          - section: The general search
            contents: internals/09_search/12_local_search/*.ipynb
          - section: The search for offers
            contents: internals/09_search/16_offers/*.ipynb
          - section: Plans
            contents: internals/10_plans/*.ipynb
          - section: Schedules
            contents: internals/11_schedule/*.ipynb
          - section: The report and the widget
            contents: internals/12_report/*.ipynb
          - section: Suggesting a domain
            contents: internals/13_suggest/*.ipynb
          - section: Datasets
            contents: internals/14_datasets/*.ipynb
          - section: Evaluation
            contents: internals/15_evaluation/*.ipynb
          - section: Plots
            contents: internals/16_plots/*.ipynb
          - section: This site
            contents: internals/17_website/*.ipynb
