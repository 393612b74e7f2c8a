// What dsh's launcher gives every plugin: its environment, which here is the policy's, and no arguments.
import { createLaunchEnvironmentSnapshot } from '@deepseek-ai/dsh-launch-environment'

/** @typedef {import('@deepseek-ai/cordis').Context} Context */

export const environment = {
  /** @param {Context} ctx */
  apply(ctx) {
    const values = /** @type {Record<string, string>} */ ({ ...process.env })
    ctx.provide('launchEnvironment', createLaunchEnvironmentSnapshot([{ source: 'process', values }]))
  },
}

export const commandLine = {
  /** @param {Context} ctx */
  apply: ctx => ctx.provide('cmdlineArgs', { get: () => [] }),
}
