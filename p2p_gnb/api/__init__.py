"""The Python face: a scikit-learn classifier, and a federation simulated on this machine."""
