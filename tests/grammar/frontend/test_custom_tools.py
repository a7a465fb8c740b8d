import pytest

from tests.support.calls import parse
from tests.support.tokenizer import build_vocabulary
from tests.support.walks import LocalCompiler
from thinkgate.grammar.constraints import ConstraintError, Ebnf, Regex, Tool, ToolUse
from thinkgate.grammar.tools import CALL_FORMATS, find_call_format
from thinkgate.server.inputs.tool_prompt import write_calls

VOCABULARY = build_vocabulary()
HERMES = find_call_format("hermes")
EDITS = Ebnf(r"""
start: "BEGIN" LF edit+ "END" LF?
edit: "file " name LF change*  // A comment.
    | "remove " name LF
name: /(.+)/
change: ("+" | "-") /(.*)/ LF -> line

%import common.LF
""")
SUMS = Ebnf("""
?start: sum
sum: sum ("+" | "-") atom | atom
atom: NUMBER | "(" sum ")" | "pi"i
%import common (NUMBER, WS)
%ignore WS
""")


@pytest.fixture(scope="module")
def compiler():
    return LocalCompiler(VOCABULARY)


def taken(compiler, form, grammar, texts):
    use = ToolUse(form.name, (Tool.custom("run", grammar),))
    compiled, found = compiler.grammar(use), []
    for text in texts:
        call = write_calls(form, [("run", {"input": text})])
        if compiled.takes(call):
            assert compiled.violation(call) is None and parse(use, [call.encode()])[1] == [
                ("run", {"input": text})
            ]
            found.append(text)
    assert not compiled.checked_afterwards
    return found


@pytest.mark.parametrize("form", CALL_FORMATS, ids=lambda form: form.name)
def test_a_custom_tools_input_is_held_to_its_grammar_in_every_format(compiler, form):
    good = ['BEGIN\nfile a "b"\n+  x = "\\n"\n-\nremove é\nEND\n', "BEGIN\nremove a\nEND"]
    assert taken(compiler, form, EDITS, [*good, "BEGIN\nEND", "BEGIN\nremove a\n+x\nEND"]) == good


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        (None, ["", 'any "text"\n'], []),
        (Regex(r'\d+ "[a-z]+"'), ['12 "ab"'], ['12 "ab" ', "12 ab"]),
        (SUMS, ["1 + (2.5 - (PI))", "+".join("1" * 80), "(" * 12 + "1" + ")" * 12], ["1 +", "(1", "1 2"]),
        (Ebnf('start: start "," start | "a".."c" ["!"] | "x"~2..3'), ["a!,xxx,c"], ["d", "x", "a,"]),
        (Ebnf('root ::= "(" root? ")"'), ["(())"], ["(()"]),
    ],
)
def test_the_input_may_be_free_or_fit_a_regex_or_a_recursive_grammar(compiler, grammar, good, bad):
    assert taken(compiler, HERMES, grammar, good + bad) == good


@pytest.mark.parametrize(
    ("grammar", "message"),
    [
        (Ebnf("start: missing"), '"missing" is not defined'),
        (Ebnf('start: ("a"'), "should be"),
        (Ebnf("start: start"), "No text fits"),
        (Regex("(a"), "not a regular expression"),
        (Regex(r"(a)\1"), "earlier group"),
    ],
)
def test_a_broken_grammar_is_refused_with_its_tool_and_its_cause(compiler, grammar, message):
    with pytest.raises(ConstraintError, match=f'"run".*{message}') as caught:
        taken(compiler, HERMES, grammar, [])
    assert caught.value.in_tools
