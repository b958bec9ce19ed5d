"""The public data sets that ship with the package."""

from importlib import resources

import pandas as pd

from survweight.base.checks import check_choice

_NAMES = ("banana", "flchain", "gbsg", "mgus2", "pbcseq", "rotterdam")


def load(name: str) -> pd.DataFrame:
    """Load a public data set, with the column names that it has in R.

    Parameters
    ----------
    name : str
        ``"flchain"``
            7,874 residents of Olmsted County; `death` by `futime` days. Dispenzieri et al.,
            Mayo Clin Proc 2012, 87:512.
        ``"rotterdam"``, ``"gbsg"``
            2,982 and 686 women with breast cancer, for developing and validating a model;
            days. Royston and Altman, BMC Med Res Methodol 2013, 13:33.
        ``"mgus2"``
            1,384 patients whose progression competes with death; months. Kyle et al.,
            N Engl J Med 2002, 346:564.
        ``"pbcseq"``
            1,945 visits of 312 patients with primary biliary cholangitis, each on a `day`;
            `status` by `futime` days is 1 for a transplant and 2 for death. Murtaugh et al.,
            Hepatology 1994, 20:126.
        ``"banana"``
            5,300 synthetic points in two classes. Rätsch, Onoda and Müller, Machine Learning
            2001, 42:287.

    Returns
    -------
    DataFrame

    Notes
    -----
    All but banana come from Terry Therneau's R package survival (LGPL >= 2).

    Examples
    --------
    >>> import survweight as sw
    >>> sw.datasets.load("flchain").shape
    (7874, 11)
    """
    check_choice("name", name, _NAMES)
    with (resources.files(__package__) / "files" / f"{name}.csv").open("rb") as file:
        data = pd.read_csv(file)
    if name == "rotterdam":  # R's order of levels, which is not alphabetical
        data["size"] = pd.Categorical(data["size"], ["<=20", "20-50", ">50"])
    return data
