"""Pure translators from what gateways, SDKs and servers send into observations.

Their bodies hold prompts and replies. A translator reads only the fields that it names, and no error quotes a value.
"""
