strategy: cycle
missions:
  no: &a {y: 1e-1}
  1.10: {<<: *a, x: 010}
