# Runs remote.py until `rollcage top` has found both of its workers on a sample, and prints that view and the summary.
touch again
rollcage run -- python remote.py 2> summary.txt &
for _ in $(seq 200); do
    view=$(rollcage top)
    if [ "$(grep -cE 'waiting .* MiB  sample|waits .* time$' <<< "$view")" = 3 ]; then break; fi
done
rm again
wait $!
echo "$view"
cat summary.txt
