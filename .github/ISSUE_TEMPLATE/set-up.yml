name: Unprotected set-up
description: Ask for a strategy, backend or feature that the support table lacks.
body:
  - type: textarea
    attributes:
      label: Which set-up, and which invalid losses do you meet in it?
    validations:
      required: true
  - type: input
    attributes:
      label: Could you test a change on real hardware? On which?
