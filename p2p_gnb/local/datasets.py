"""The small data sets that come with scikit-learn."""

from p2p_gnb.tables.formats.frames import ArraySource

LABELS = {"iris": "species", "wine": "cultivar", "breast-cancer": "diagnosis", "digits": "digit"}


def load(name: str, whole: bool = False) -> list[ArraySource]:
    """Return the training and the test rows, or all rows as one table."""
    from sklearn import datasets
    from sklearn.model_selection import train_test_split

    bunch = getattr(datasets, f"load_{name.replace('-', '_')}")()
    header = [*map(str, bunch.feature_names), LABELS[name]]
    labels = bunch.target_names[bunch.target]
    if whole:
        return [ArraySource(name, header, [*bunch.data.T, labels])]
    x, x_test, y, y_test = train_test_split(bunch.data, labels, test_size=0.3, random_state=42)
    return [ArraySource(name, header, [*x.T, y]), ArraySource(name, header, [*x_test.T, y_test])]
