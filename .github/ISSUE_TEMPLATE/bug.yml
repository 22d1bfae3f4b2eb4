name: Bug
description: A hang, a wrong update, or a difference from upstream on clean data.
body:
  - type: textarea
    attributes:
      label: What happened, and what did you expect?
      description: For a hang, add a stack from each rank, for example from `py-spy dump`.
    validations:
      required: true
  - type: textarea
    attributes:
      label: A script that shows it
      description: Two CPU ranks are often enough.
      render: python
  - type: dropdown
    attributes:
      label: Does it also happen with `invalid_loss_strategy = "off"`?
      options: ["Not tried", "Yes", "No"]
  - type: input
    attributes:
      label: Versions of lightning and torch, strategy, backend, precision and number of ranks
    validations:
      required: true
