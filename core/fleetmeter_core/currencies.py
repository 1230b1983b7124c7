"""How finely each currency is paid."""

# By ISO 4217. Every other currency has two places.
_CODES_BY_PLACES = {
    0: "BIF CLP DJF GNF ISK JPY KMF KRW PYG RWF UGX UYI VND VUV XAF XOF XPF",
    3: "BHD IQD JOD KWD LYD OMR TND",
    4: "CLF UYW",
}
_PLACES = {code: places for places, codes in _CODES_BY_PLACES.items() for code in codes.split()}


def minor_places(currency: str) -> int:
    """The decimal places of its minor unit: 2 for a euro's cents, and 0 for the yen."""
    return _PLACES.get(currency, 2)
