from xml.etree import ElementTree

from convchain.zoo.report import Report, Result


def test_any_name_fits_in_junit():
    text = Report([Result('<a "&\x01', "onnx", "crashed", "\x1b[0m]]>", None, 0.1)]).to_junit()
    case = ElementTree.fromstring(text).find("testsuite/testcase")
    assert (case.get("classname"), case[0].get("message")) == ('<a "&\ufffd', "\ufffd[0m]]>")
