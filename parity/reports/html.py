"""The report as one web page."""

from html import escape

from bert_parity.parity.results import Report


def web_page(report: Report) -> str:
    return f"<!doctype html><meta charset=utf-8><title>bert-parity</title><pre>{escape(str(report))}</pre>"
