name: Report from a Mac
description: Something failed on your Neural Engine, or everything worked. Both help.
labels: [hardware]
body:
  - type: markdown
    attributes:
      value: |
        anetrain is developed on a simulator. The report below lets that simulator behave as your Mac does, so that
        a failure can be reproduced and a fix tested without your machine.
  - type: textarea
    id: doctor
    attributes:
      label: Doctor's report
      description: >-
        Run `anetrain doctor --json | pbcopy` and paste the result. If one model fails, add `--model` and the
        batch and length flags that you used. The report names the chip, the macOS build and the model's sizes,
        and no user, host, path or model name.
      render: json
    validations:
      required: true
  - type: textarea
    id: problem
    attributes:
      label: What happened
      description: The command, what you expected, and its standard error. Check it for private paths and data.
      render: text
  - type: textarea
    id: timings
    attributes:
      label: Timings
      description: >-
        The output of `anetrain bench peak`, `anetrain bench matmul` and
        `anetrain bench train --model stories110m`, if you have a few minutes.
      render: text
