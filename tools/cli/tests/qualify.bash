# shellcheck shell=bash
# For the tests of weft qualify. A run leaves what it printed in $said, and its results in $out.json and $out.html.
# shellcheck source=scripts/lib/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/../../../scripts/lib/common.sh"

said='' out=''
# No verdict may depend on the machine's speed.
# shellcheck disable=SC2034  # read by the scripts that source this file
patient=(--patience 90 --wait 120)

# ends STATUS COMMAND...
ends() {
  local status=0
  said=$(timeout 700 "${@:2}" 2>&1 </dev/null) || status=$?
  ((status == $1)) || die "'${*:2}' ended with $status, and not $1: $said"
}

has() { grep -Eq -- "$1" <<<"$said" || die "'$1' is not in: $said"; }

# The jq filter gives true for the results.
holds() { jq --exit-status "$1" "$out.json" >/dev/null || die "'$1' does not hold after: $said"; }

# fails_with CHECK HOSTS CAUSE REMEDY: that is the only failure. The last two are patterns.
fails_with() {
  has '^FAIL: '
  holds '.passed == false and ([.findings[] | select(.severity == "failed")] | length == 1 and (.[0] |
    .check == "'"$1"'" and (.hosts | join(",")) == "'"$2"'" and (.cause | test("'"$3"'")) and (.remedy | test("'"$4"'"))))'
}

# shown NAME FILTER: the experiment has passed, and the filter gives true for each of its pairs.
shown() {
  holds '[.experiments[] | select(.name == "'"$1"'" and .status == "passed") | .pairs[] | .checked_bytes > 0 and ('"$2"')] |
    length > 0 and all'
}

page_shows() { python3 "$root/tools/cli/tests/qualify-page.py" "$@" || die "$1 is wrong"; }
