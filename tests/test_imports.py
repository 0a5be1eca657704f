"""No files import each other, even inside a function or for types alone, which import-linter is told to overlook."""

from graphlib import TopologicalSorter

import grimp


def test_the_imports_have_no_cycle():
    graph = grimp.build_graph("alambique", exclude_type_checking_imports=False, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(TopologicalSorter(imports).static_order())  # A CycleError lists the files of one cycle.
    assert order.index("alambique.pipeline.lm") < order.index("alambique.pipeline.task")
