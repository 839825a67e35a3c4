# Gives an agent a task, and keeps its patch and the audit log as an artifact.
#
# Copy this to .github/workflows/agent.yml and run-agent to .github/run-agent. Set the repository's
# variable USRUN_GIT to usrun's git URL, and its secret ANTHROPIC_API_KEY.
name: agent

on:
  workflow_dispatch:
    inputs:
      task:
        description: What the agent is to do
        required: true

permissions:
  contents: read

jobs:
  agent:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          # Otherwise the job's token is in .git/config, which the agent can read.
          persist-credentials: false

      - name: Install usrun and the agent
        env:
          USRUN_GIT: ${{ vars.USRUN_GIT }}
        run: |
          cargo install --locked --git "$USRUN_GIT" usrun
          npm install --global @anthropic-ai/claude-code

      - name: Run the agent
        env:
          # The agent gets a placeholder; the claude profile adds the key to requests to its API.
          ANTHROPIC_API_KEY: ${{ secrets.ANTHROPIC_API_KEY }}
          TASK: ${{ inputs.task }}
        run: >
          .github/run-agent "$RUNNER_TEMP/results" --timeout 30m --memory 4G --disk 5G
          -- claude --dangerously-skip-permissions --print -- "$TASK"

      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: agent-results
          path: ${{ runner.temp }}/results
