peers:
  - {name: ana, public_key: p2pgnb1-2a5bd6ucirlxh3whgbfj7j3a455omjtrmto3jcaenyi3exaeizc4drhn}
  - {name: ben, public_key: p2pgnb1-grbaucqcebiaoi7mjaphstxfh6t2vo2ztynyxrzt3hgh27natjvp3rc3}
  - {name: stat, public_key: p2pgnb1-jt2jh6js7p24ht3h7dcbpxmdxfdwyxqbootjh3kuwkwfwuld3ak7i64m, analyst: true}
  - {name: hub, public_key: p2pgnb1-yq4a3ochv5bqlhxvcxct346p5stkljfmr5tbo2otieasn5la2e76skvp, address: '127.0.0.1:31034', relay: true}
