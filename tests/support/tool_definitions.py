"""Tools as the routes hand them to the input processor."""

from thinkgate.server.api.tools import distinct, read_tool


def read_tools(tools):
    return distinct(read_tool(tool, f"tools[{index}]") for index, tool in enumerate(tools))
