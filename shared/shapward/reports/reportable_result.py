"""The base class of results that have a report."""

from importlib import import_module
from os import PathLike

from shapward.options.signatures import OptionValues, expand_options
from shapward.reports.options import ReportOptions
from shapward.reports.report import Report, create_report
from shapward.results.base import Result


class ReportableResult(Result):
    """A result whose document is built by the `report` module in the package of its class."""

    @expand_options(ReportOptions)
    def report(self, path: str | PathLike[str] | None = None, *, options: OptionValues) -> Report:
        """Build the report for a clinical reader.

        Parameters
        ----------
        path : str or path
            If passed, the report is also written: to this .html or .pdf file, or else to this directory in
            both formats, with the figures as SVG and PNG.

        Returns
        -------
        Report
            The report, which `save` writes to a path.

        Examples
        --------
        >>> import numpy as np, pandas as pd, shapward
        >>> data = pd.DataFrame({"a": [0.0, 1.0, 2.0], "b": [1.0, 0.0, 2.0]})
        >>> result = shapward.shapley(lambda rows: rows["a"] + rows["b"], data)
        >>> report = result.report(title="Readmission", units={"a": "years"})
        """
        report = self.build_report(ReportOptions.parse(options))
        if path is not None:
            report.save(path)
        return report

    def build_report(self, options: ReportOptions) -> Report:
        package = type(self).__module__.rpartition(".")[0]
        return create_report(import_module(f"{package}.report").build_document(self, options), options)
