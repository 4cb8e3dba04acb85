"""Times models as apps often call them: in fp32, with NumPy arrays, or five times a second."""

import sys
from concurrent.futures import ThreadPoolExecutor

from bench import models
from bench.jobs import JobError
from bench.measure import Result
from bench.options import make_parser, parse
from bench.report import Report

_ROWS = ["resnet50-fp32", "bert-base-fp32", "resnet50-every-200ms", "resnet50-numpy", "upscaler-numpy"]


def main() -> int:
    options = parse(make_parser("apps", __doc__), _ROWS)
    report = Report(options, ["libraries"])
    with ThreadPoolExecutor(2 * len(options.names)) as pool:
        work = [pool.submit(models.run_kiln, row, options, report) for row in options.names]
        for row in options.names:
            if row.endswith("fp32"):
                work.append(pool.submit(models.run_peer, row, "libraries", options, report))
            else:
                report.add(row, "libraries", Result())
        for future in work:
            future.result()
    return report.finish("", lambda _row, _result: "")


if __name__ == "__main__":
    try:
        sys.exit(main())
    except JobError as failure:
        sys.exit(str(failure))
