"""`make lint` checks the layers, but leaves out imports that exist only for type checking."""

from graphlib import TopologicalSorter

import grimp


def test_no_module_is_in_an_import_cycle():
    graph = grimp.build_graph("mf_torch", cache_dir=None)
    modules = graph.modules - {"mf_torch"}  # it names the public API, for type checkers alone
    imports = {name: graph.find_modules_directly_imported_by(name) & modules for name in modules}
    assert set(TopologicalSorter(imports).static_order()) == modules
