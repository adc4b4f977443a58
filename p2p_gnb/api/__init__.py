"""The Python face: scikit-learn estimators, and a federation simulated on this machine."""
