import shutil
import subprocess

import pytest

from hetrl.backends.verl.text.placeholders import is_known, readable, reason_of
from hetrl.backends.verl.text.shell.script import Script
from hetrl.errors import InputError

SCRIPTS = [
    r"""go a\ b 'c "d' "e 'f\" \$g \h" i#j "" x='[1, 2]' # k""",
    "go a \\\n  b\\\nc 2>&1 </dev/null | cat",
    'A=1; B="$A  2"; A+=0; go $A $B "$B" ${A}x "${C:-d e}" ${C:-${A} f} ${A:+y} ${C:+z}',
    'E=; : "${F:=4}"; go "${E:-a}" "${E-b}" $E $F "$@" ${1:-first} $#',
    'A=(a "b c"  # why\n d); A+=(e); N=(); go "${A[@]}" ${#A[@]} ${A[1]} "${A[*]}" '
    '"${N[@]}" ${A[@]+"${A[@]}"}',
    "P=2; Q=$((P * 1024)); go $(( (Q + $P) / 3 )) $((-7 / 2)) $((-7 % 2)) $((2 ** P)) $((P > 1 ? 5 : 6))",
    "N=3; ((N *= 2)); let M=N+1; go $N $M $(expr $N \\* 2) `echo a b` $(((N + M) * 1))",
    'P=/m/Org/a.b.c; go ${P##*/} ${P#*/} ${P%.*} ${P%%.*} ${P//./_} ${P,,} $(basename "$P") ${#P}',
    'X=b; if [ "$X" = a ]; then Y=1; elif [[ $X == b* && ! ( -z $X || 1 -gt 2 ) ]]; then Y=2; '
    "else Y=3; fi; go $Y",
    'X=2; [ $X -gt 1 ] && Y=a || Y=b; test -n "$U" || Z=c; if (( X > 2 )); then Z=d; fi; go $Y $Z',
    "case gpu in\n npu) N=1;;\n cpu | g*) N=2\n ;;\n *) N=3;;\nesac\ngo $N",
    'f() { local a=$1; shift; go $a "$@"; return; go no; }\nfunction g { f x "y z"; }\ng',
    'for k in a b; do L="${L:-} $k=1"; done; go $L',
    ": <<'END'\nit's go no\nEND\nC='go \"a b\"'; eval \"$C\"",
    "for n in 4 2 1; do [ $n = 4 ] && continue; N=$n; break; done; go $N",
    'I=0; L=; while [ $I -lt 3 ]; do L="$L $I"; I=$((I + 1)); done; until true; do L=; done; go $L',
    "for a in 1 2; do while true; do break; done; N=$a; done; go $N",
    "while [ $# -gt 0 ]; do N=1; shift; done; X=1; unset X; go ${N:-0} ${X:-2}",
]


def commands(text):
    script = Script({})
    script.interpret(text)
    return script.commands


def arguments(text):
    [words] = [command.words[1:] for command in commands(text) if command.words[0] == "go"]
    return words


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash to compare with")
@pytest.mark.parametrize("text", SCRIPTS)
def test_a_command_gets_the_arguments_that_bash_gives_it(text):
    printing = f'go() {{ printf "%s\\0" "$@"; }}\n{text}'
    ran = subprocess.run(
        [shutil.which("bash"), "-c", printing], capture_output=True, text=True, env={}, check=False
    )
    assert arguments(text) == ran.stdout.split("\0")[:-1]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("\nN=$(nproc)\ngo $((N / 2))", "the variable N, which comes from '$(nproc)' at line 2"),
        ("go $HOME", "the variable HOME at line 1, which the script does not set"),
        (
            "N=1\nif [ -d /x ]; then N=2; fi\ngo $N",
            "the variable N, which comes from the condition at line 2",
        ),
        ("go $(echo 8 | wc -l)", "'$(echo 8 | wc -l)' at line 1"),
        ("go $((1 / 0))", "the arithmetic '1 / 0' at line 1"),
    ],
)
def test_what_only_a_run_would_know_carries_its_reason(text, reason):
    assert [reason_of(word) for word in arguments(text)] == [reason]


def test_an_undecided_branch_puts_only_its_own_overrides_in_doubt():
    words = arguments("A=(a=1); B='b=1'; if probe; then A+=(c=1); B=\"$B d=1\"; fi; go ${A[@]} $B")
    assert [readable(word) for word in words] == ["a=1", "c=1...", "b=1", "d=1..."]


def test_a_branch_that_exits_leaves_no_doubt():
    assert arguments("if probe; then N=4; else N=0; exit 1; fi; go $N") == ["4"]


def test_the_machine_has_no_ascend_npu():
    assert arguments("go $(python3 -c 'import torch_npu' 2>/dev/null && echo npu || echo gpu)") == ["gpu"]


def test_nothing_is_run(tmp_path):
    assert not is_known(*arguments(f"touch {tmp_path}/a; echo > {tmp_path}/b; go $(mkdir {tmp_path}/c)"))
    assert list(tmp_path.iterdir()) == []


def test_a_command_sees_exported_variables_and_its_own():
    assert commands("export A=1 B; B=2; C=3; D=4 go")[0].env == {"A": "1", "B": "2", "D": "4"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\ngo 'a", "line 2: a ' is never closed"),
        ("if true; then go\n", "expected `fi`"),
        ("A=xx\n" + "A=$A$A\n" * 40, "expands without end"),
    ],
)
def test_a_script_that_cannot_be_followed_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        commands(text)


@pytest.mark.parametrize(
    "loop",
    ["for n in 1 2; do N=$n; probe && break; done", "while probe; do N=2; done", "for ((;;)); do N=2; done"],
)
def test_what_a_loop_of_unknown_length_changes_is_unknown(loop):
    changed, kept = arguments(f"N=0; M=5; {loop}; go $N $M")
    assert ("loop at line 1" in reason_of(changed), kept) == (True, "5")
