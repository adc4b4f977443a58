# An example federation: five peers that classify iris flowers. `scripts/launch_local.sh` runs it.
# Every key is described in docs/configuration.md.

federation: iris-demo

# This order is the ring. `p2p-gnb local` gives each peer a throwaway key and a free port.
# For a real federation, each site runs `p2p-gnb keygen NAME --address HOST:PORT`,
# which prints the entry to put here, with its public_key.
peers:
  - name: peer-1
    address: 127.0.0.1:5551
  - name: peer-2
    address: 127.0.0.1:5552
  - name: peer-3
    address: 127.0.0.1:5553
  - name: peer-4
    address: 127.0.0.1:5554
  - name: peer-5
    address: 127.0.0.1:5555

quorum: all     # or how many sites may go ahead once the timeout has passed
timeout: 10m    # how long to wait for the others to arrive

# Columns are matched by name, and any others are ignored.
schema:
  label: species
  classes: [setosa, versicolor, virginica]
  features:
    - sepal length (cm)
    - sepal width (cm)
    - petal length (cm)
    - petal width (cm)

model:
  kind: naive-bayes
  var_smoothing: 1e-9   # as in scikit-learn

evaluation:
  holdout: 0.3          # the share of its rows that a site tests on, if it has no --test table
