"""No module imports itself by way of others, not even inside a function or only for its types."""

import graphlib

import grimp


def test_no_import_circles():
    graph = grimp.build_graph("tileknn", cache_dir=None)  # Unlike the contracts, with imports for types.
    imports = {one: graph.find_modules_directly_imported_by(one) for one in graph.modules}
    assert len(imports) > 200
    graphlib.TopologicalSorter(imports).prepare()  # Its error names the circle.
