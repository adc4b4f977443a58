schema:
  label: y
  classes: [ill, well]
  features: [age, flag, {name: region, categories: [island, north, south]}]
