website:
  sidebar:
    contents:
      - text: Home
        href: index.ipynb
      - 00_start.ipynb
      - section: Concepts
        contents:
          - 01_domain.ipynb
          - 03_features.ipynb
          - 05d_scm.ipynb
          - 07_cbfi.ipynb
          - 08a_effects.ipynb
          - 08b_diagnosis.ipynb
          - search/02_beam.ipynb
          - search/03b_general.ipynb
          - search/04a_leaves.ipynb
          - search/04b_boxes.ipynb
          - search/04c_sets.ipynb
          - search/04d_exact.ipynb
          - 12_explainer.ipynb
      - section: Guides
        contents:
          - guides/01_your_own_model.ipynb
          - guides/02_domain_knowledge.ipynb
          - guides/03_one_applicant.ipynb
          - guides/04_portfolios.ipynb
      - section: Case studies
        contents:
          - case_studies/01_diabetes.ipynb
          - case_studies/02_loan.ipynb
      - section: Benchmarks
        contents:
          - benchmarks/00_protocol.ipynb
          - benchmarks/01_paper.ipynb
          - benchmarks/02_ablations.ipynb
          - benchmarks/03_durability.ipynb
          - benchmarks/04_speed.ipynb
          - benchmarks/05_scale.ipynb
      - section: Reference
        contents:
          - 20_api.ipynb
          - plots/06_plots.ipynb
          - 14b_evaluation.ipynb
          - 15c_datasets.ipynb
          - 13_durability.ipynb
          - 21_demo.ipynb
          - contributing.ipynb
      - section: Inside the library
        contents:
          - section: Data and models
            contents:
              - 02a_columns.ipynb
              - 02b_schema.ipynb
              - 04_model.ipynb
              - 15a_loan_records.ipynb
              - 15b_synthetic_loans.ipynb
          - section: The graph
            contents:
              - 05a_mechanisms.ipynb
              - 05b_propagation.ipynb
              - 05c_graph_check.ipynb
          - section: The fast copy
            contents:
              - fast/01_trees.ipynb
              - fast/02a_encoding.ipynb
              - fast/02b_rewriting.ipynb
              - fast/03_copy.ipynb
          - section: Searching
            contents:
              - 06_problem.ipynb
              - search/01_rounds.ipynb
              - search/03a_steps.ipynb
              - search/05_hints.ipynb
              - search/06_baselines.ipynb
              - 11a_verifying.ipynb
              - 11b_solving.ipynb
              - 11c_batches.ipynb
          - section: Results
            contents:
              - 08c_population.ipynb
              - 09a_outcome.ipynb
              - 09b_slack.ipynb
              - 10c_plan.ipynb
              - 10a_records.ipynb
              - 10b_audit.ipynb
              - 10d_plans.ipynb
              - 11d_rechecking.ipynb
              - 14a_metrics.ipynb
          - section: Drawing
            contents:
              - plots/01_canvas.ipynb
              - plots/02_effects.ipynb
              - plots/03_layers.ipynb
              - plots/04_graphs.ipynb
              - plots/05_plans.ipynb
          - section: Plumbing
            contents:
              - support/01_names.ipynb
              - support/02_files.ipynb
              - support/03_kernels.ipynb
              - support/04_domain_file.ipynb
              - support/05_elicit.ipynb
              - support/06_display.ipynb
              - support/07_json_values.ipynb
